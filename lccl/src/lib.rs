//! Low-latency collectives on one host.
