"""Settings that tune the original. They may be assigned, and change nothing."""

benchmark = False
hash_rsv_ratio = 2
