"""Speed and exactness, beside the peers. Run them with `make bench`."""
