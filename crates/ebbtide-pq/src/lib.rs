//! Experimental post-quantum key exchanges and signatures for Ebbtide.
