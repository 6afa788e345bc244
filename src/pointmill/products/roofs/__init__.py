"""Single buildings: blocks split at the steps of their roofs or along a register, with heights."""
