//! Pipelines, with ranks as threads.

mod fixture;
mod layouts;
mod misuse;
mod order;
mod progress;
mod random;
mod steps;
mod windows;
