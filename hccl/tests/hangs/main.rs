//! Errors name the rank and the call behind a hang, and a healthy job raises no alarm.
//!
//! The mock runs in hardware mode here, in which it explains nothing and tells no rank of a death.

mod deaths;
mod explanations;
mod fixture;
mod healthy;
mod records;
