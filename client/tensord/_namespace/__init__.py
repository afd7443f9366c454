"""The functions of the Array API namespace that are not ops: they run on the client."""
