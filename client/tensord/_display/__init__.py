"""The display of tensors, reports and explanations in a terminal or a notebook. Nothing here makes a request."""
