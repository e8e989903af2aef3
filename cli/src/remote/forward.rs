//! `simmer port-forward`

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use reqwest::Method;
use tokio::net::{TcpListener, TcpStream};

use super::route;
use crate::client;

#[derive(clap::Args)]
pub struct Args {
    /// A sandbox's id or a tenant's key
    name: String,
    /// A local port of 0 takes any that is free
    #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_ports)]
    ports: (u16, u16),
    #[command(flatten)]
    gateway: client::Args,
}

fn parse_ports(text: &str) -> Result<(u16, u16), std::num::ParseIntError> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    Ok((local.parse()?, remote.parse()?))
}

pub async fn run(Args { name, ports: (local, remote), gateway }: Args) -> Result<()> {
    let sandbox = route(&gateway, &name).await;
    gateway.call(Method::GET, &sandbox, None).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await;
    let listener = listener.with_context(|| {
        format!("cannot listen on port {local}: name another, as in 8080:{remote}")
    })?;
    println!("{} leads to port {remote}. Ctrl-C stops it.", listener.local_addr()?);
    let path = format!("{sandbox}/ports/{remote}/connect");
    let carry = async |mut near: TcpStream| match gateway.upgrade(&path, "tcp").await {
        Ok(mut far) => drop(tokio::io::copy_bidirectional(&mut near, &mut far).await),
        Err(error) => eprintln!("simmer: {error:#}"),
    };
    let mut open = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => open.push(carry(accepted?.0)),
            Some(()) = open.next() => {}
        }
    }
}
