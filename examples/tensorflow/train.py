"""Learns y = 2x with MultiWorkerMirroredStrategy. All that it knows of ddpjob is where the output goes."""

import os
from pathlib import Path

import keras
import tensorflow as tf

EPOCHS, GLOBAL_BATCH_SIZE = 10, 32
output = Path(os.environ.get("DDPJOB_OUTPUT_DIR", "output"))

strategy = tf.distribute.MultiWorkerMirroredStrategy()  # reads TF_CONFIG, and must come before any other operation
rank = strategy.cluster_resolver.task_id or 0

keras.utils.set_random_seed(0)
x = tf.random.stateless_uniform((512, 1), seed=(0, 0), minval=-1, maxval=1)
batches = strategy.experimental_distribute_dataset(
    tf.data.Dataset.from_tensor_slices((x, 2 * x)).batch(GLOBAL_BATCH_SIZE)
)
with strategy.scope():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(learning_rate=0.02, momentum=0.5)
    optimizer.build(model.trainable_variables)

# After a fault the script starts again from the top. A checkpoint becomes the latest only when it is whole.
done = tf.Variable(0)
checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, done=done)
checkpoints = tf.train.CheckpointManager(checkpoint, output / "tensorflow", max_to_keep=2)
if checkpoints.restore_or_initialize() and rank == 0:
    print(f"resuming after epoch {int(done)}")


@tf.function
def step(batch):
    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x) - y)) / GLOBAL_BATCH_SIZE  # the replicas' gradients are summed
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return strategy.reduce("SUM", strategy.run(on_replica, batch), axis=None)


for epoch in range(int(done) + 1, EPOCHS + 1):
    for batch in batches:
        loss = step(batch)
    done.assign(epoch)
    if rank == 0:
        checkpoints.save(epoch)
        print(f"epoch {epoch}: loss {float(loss):.2e}")

predictions = model(tf.constant([[1.0], [5.0]]))[:, 0].numpy().tolist()
print(f"rank {rank} of {strategy.num_replicas_in_sync} has learnt that 1 and 5 give {predictions}")
