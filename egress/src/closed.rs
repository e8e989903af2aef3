//! Addresses that are not the public internet's, after IANA's special-purpose registries.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

const RANGES: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 \
    192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 \
    203.0.113.0/24 224.0.0.0/3 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20";
/// Azure's host services answer on this public address.
const PLATFORM: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);

/// The IPv4 address that a mapped, NAT64 or 6to4 address leads to, or else the address itself.
pub fn unwrapped(address: IpAddr) -> IpAddr {
    let IpAddr::V6(six) = address else { return address };
    match six.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}

pub fn is_special(address: IpAddr) -> bool {
    static NETWORKS: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| RANGES.split(' ').map(|range| range.parse().expect("a CIDR")).collect());
    let address = unwrapped(address);
    address == PLATFORM || NETWORKS.iter().any(|network| network.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn special_addresses_are_so_in_every_form() {
        let special = "0.0.0.0 127.9.9.9 169.254.169.254 100.100.100.200 172.31.0.1 255.255.255.255 \
            168.63.129.16 :: ::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::808:808 \
            2002:7f00:1:: 2001::1 fd00:ec2::254 fe80::1 ff02::1";
        let public = "8.8.8.8 172.32.0.1 100.128.0.1 2600::1 ::ffff:8.8.8.8 64:ff9b::808:808";
        for (addresses, expected) in [(special, true), (public, false)] {
            for address in addresses.split(' ') {
                assert_eq!(is_special(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
