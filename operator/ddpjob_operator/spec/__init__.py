"""The DDPJob resource as a model. The CRD and the field reference are generated from it."""
