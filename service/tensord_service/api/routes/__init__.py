"""The routes of the REST API and of the Open Inference Protocol."""
