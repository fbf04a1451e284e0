//! Rank tables: which rank runs on which device of which server.
