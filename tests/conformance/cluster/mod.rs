//! Many hosts on PostgreSQL and S3, and one host with either.
//!
//! They need `weed` and `nft` on `PATH`, and PostgreSQL's programs in `SIMMER_TEST_POSTGRES`.

mod agreement;
mod chaos;
mod customers;
mod data;
mod dialects;
mod drain;
mod folders;
mod forwarding;
mod fuse;
mod hosts;
mod jobs;
mod link;
mod loss;
mod outages;
mod shared;
pub mod site;
mod storage;
pub mod support;
