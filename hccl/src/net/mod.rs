//! Framed, authenticated TCP connections between our own processes.
