//! Classifies an IP address as public, private or local.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressClass {
    Public,
    Private,
    /// This machine, a link-local or multicast address, or a cloud's metadata service.
    Local,
}

/// The metadata services of Alibaba, Azure and Oracle, which are outside the link-local range.
const METADATA_V4: [[u8; 4]; 3] = [[100, 100, 100, 200], [168, 63, 129, 16], [192, 0, 0, 192]];

/// Classifies `address`. `own` holds this machine's addresses.
pub fn classify(address: IpAddr, own: &[IpAddr]) -> AddressClass {
    match address {
        _ if own.contains(&address) => AddressClass::Local,
        IpAddr::V4(address) => classify_v4(address),
        IpAddr::V6(address) => match embedded_ipv4(address) {
            Some(inner) => classify(inner.into(), own),
            None => classify_v6(address),
        },
    }
}

fn classify_v4(address: Ipv4Addr) -> AddressClass {
    match address.octets() {
        octets if METADATA_V4.contains(&octets) => AddressClass::Local,
        [0 | 127 | 224.., ..] | [169, 254, ..] => AddressClass::Local,
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [192, 0, 0, _] => AddressClass::Private,
        _ => AddressClass::Public,
    }
}

fn classify_v6(address: Ipv6Addr) -> AddressClass {
    match address.segments() {
        // These are the metadata services of AWS, Google, Oracle and Scaleway.
        [0xfd00, 0xec2 | 0xc1 | 0x42, ..] | [0xfd20, 0xce, ..] => AddressClass::Local,
        [0xfe80..=0xfebf | 0xff00.., ..] => AddressClass::Local,
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] | [0x64, 0xff9b, 1, ..] => AddressClass::Private,
        _ => AddressClass::Public,
    }
}

/// Returns the IPv4 address inside a mapped, compatible, NAT64 or 6to4 address. `::` and `::1` give 0.0.0.x.
fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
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
    fn an_address_has_the_same_class_in_every_form() {
        let own = ["203.0.113.7".parse().unwrap()];
        let local = "127.0.0.1 127.9.9.9 0.0.0.0 169.254.169.254 100.100.100.200 168.63.129.16 224.0.0.1 \
            255.255.255.255 203.0.113.7 :: ::1 fe80::1 ff02::1 fd00:ec2::254 ::ffff:127.0.0.1 ::ffff:203.0.113.7 \
            64:ff9b::a9fe:a9fe 2002:7f00:1::";
        let private = "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 fd12::1 64:ff9b::a00:1";
        let public = "203.0.113.8 172.32.0.1 100.128.0.1 2001:db8::1 64:ff9b::cb00:7108";
        for (addresses, expected) in
            [(local, AddressClass::Local), (private, AddressClass::Private), (public, AddressClass::Public)]
        {
            for address in addresses.split_whitespace() {
                assert_eq!(classify(address.parse().unwrap(), &own), expected, "{address}");
            }
        }
    }
}
