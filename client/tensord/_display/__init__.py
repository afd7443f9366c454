"""What a terminal and a notebook show of tensors, reports and explanations. Nothing here makes a request."""
