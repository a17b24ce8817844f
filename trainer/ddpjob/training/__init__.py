"""What a training script calls. `Run` is a thin front for the modules beside it."""
