"""Training, export and quantisation. Nothing here knows a task.

`launcher` starts the processes, and `worker.run_training` is what each of them does.
"""
