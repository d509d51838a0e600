//! The client side: reaching a server, and moving files until they are done.

mod batch;
mod budget;
pub(crate) mod dial;
mod download;
pub(crate) mod fault;
pub(crate) mod get;
mod link;
pub(crate) mod opener;
mod paths;
pub(crate) mod progress;
pub(crate) mod put;
mod reply;
pub(crate) mod report;
mod session;
mod tcp;
mod tcpls;
mod uplink;
mod upload;
mod url;

pub(crate) use self::paths::PathSpec;
pub(crate) use self::uplink::Uplink;
pub(crate) use self::url::{Origin, Url};
