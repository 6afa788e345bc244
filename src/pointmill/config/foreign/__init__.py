"""Other tools' configs, as published, turned into ours."""
