//! What kind of place an address is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Public,
    Private,
    /// This machine, its link, or its cloud's metadata service.
    Local,
}

/// Metadata services outside the link-local range: Alibaba's, Azure's and Oracle's.
const METADATA_V4: [[u8; 4]; 3] = [[100, 100, 100, 200], [168, 63, 129, 16], [192, 0, 0, 192]];

/// `own` holds this machine's addresses.
pub fn reach(address: IpAddr, own: &[IpAddr]) -> Reach {
    match address {
        _ if own.contains(&address) => Reach::Local,
        IpAddr::V4(address) => reach_v4(address),
        IpAddr::V6(address) => match embedded(address) {
            Some(inner) => reach(inner.into(), own),
            None => reach_v6(address),
        },
    }
}

fn reach_v4(address: Ipv4Addr) -> Reach {
    match address.octets() {
        octets if METADATA_V4.contains(&octets) => Reach::Local,
        [0 | 127 | 224.., ..] | [169, 254, ..] => Reach::Local,
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [192, 0, 0, _] => Reach::Private,
        _ => Reach::Public,
    }
}

fn reach_v6(address: Ipv6Addr) -> Reach {
    match address.segments() {
        // The metadata services of AWS, Google, Oracle and Scaleway.
        [0xfd00, 0xec2 | 0xc1 | 0x42, ..] | [0xfd20, 0xce, ..] => Reach::Local,
        [0xfe80..=0xfebf | 0xff00.., ..] => Reach::Local,
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] | [0x64, 0xff9b, 1, ..] => Reach::Private,
        _ => Reach::Public,
    }
}

/// The IPv4 address inside a mapped, compatible, NAT64 or 6to4 address. `::` and `::1` give 0.0.0.x.
fn embedded(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_the_same_reach_in_every_form() {
        let own = ["203.0.113.7".parse().unwrap()];
        let local = "127.0.0.1 127.9.9.9 0.0.0.0 169.254.169.254 100.100.100.200 168.63.129.16 224.0.0.1 \
            255.255.255.255 203.0.113.7 :: ::1 fe80::1 ff02::1 fd00:ec2::254 ::ffff:127.0.0.1 ::ffff:203.0.113.7 \
            64:ff9b::a9fe:a9fe 2002:7f00:1::";
        let private = "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 fd12::1 64:ff9b::a00:1";
        let public = "203.0.113.8 172.32.0.1 100.128.0.1 2001:db8::1 64:ff9b::cb00:7108";
        for (addresses, expected) in [(local, Reach::Local), (private, Reach::Private), (public, Reach::Public)] {
            for address in addresses.split_whitespace() {
                assert_eq!(reach(address.parse().unwrap(), &own), expected, "{address}");
            }
        }
    }
}
