"""The public functions that are not ops, such as `asarray`, `grad` and `explain`. They run on the client."""
