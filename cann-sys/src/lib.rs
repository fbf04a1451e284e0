//! C types, the function table and the loader for CANN.
