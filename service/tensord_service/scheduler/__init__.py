"""What tenants share: the queue, the memory accounts and the quotas."""
