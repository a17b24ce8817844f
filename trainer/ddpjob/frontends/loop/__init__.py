"""The training loop behind `ddpjob.init`.

Unlike under `ddpjob.protect`, ddpjob here sets the seeds, orders the data and wraps the model. So it can work out each
step's samples and random state from the run's position, and keep the same batches when the job is resized.
"""
