//! The trust system's data structures and decisions, and the exchange in the simulator.

mod evidence;
mod exchange;
mod formula;
mod support;
mod termination;
mod tree;
mod verifier;
