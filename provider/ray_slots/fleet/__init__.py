"""The caller's view of the hosts: links, the cache, launches and retries."""
