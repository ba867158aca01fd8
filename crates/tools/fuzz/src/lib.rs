//! What must hold whatever the input. Each check panics if it does not.

pub mod ghosts;
mod guest;
pub mod ioctls;
pub mod libraries;
mod mutate;
pub mod planner;
