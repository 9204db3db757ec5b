"""The self-contained HTML report of `bench --report`, and the extra measurements that it needs."""
