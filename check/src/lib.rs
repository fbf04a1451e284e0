//! Finds deadlocks, races and wrong results in schedules and traces.
