//! Plugins on simulated connections.

mod faulty;
mod fec;
mod interface;
mod limits;
mod loading;
mod operations;
mod shipped;
mod support;
mod traits;
mod tutorial;
