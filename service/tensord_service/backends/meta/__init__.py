"""The Meta key: tensors with a layout and a count of bytes, and no data. No device has it; `explain` runs on it."""
