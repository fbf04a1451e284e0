//! What a launcher tells a process, and how its ranks first meet.
