"""Shape metadata: a tensor's sizes and strides, and what they say about its layout in memory."""
