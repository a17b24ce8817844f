"""The DDPJob resource as pydantic models, and the code that reads and checks manifests.

The CRD, the JSON Schema and docs/fields.md are generated from the models. A field's docstring becomes its description.
"""
