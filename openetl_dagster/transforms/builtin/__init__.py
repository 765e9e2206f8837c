"""The steps that a pipeline can name under `transform` and `validation`."""
