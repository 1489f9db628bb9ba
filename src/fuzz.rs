//! The entry points of the targets in fuzz/. Each takes any bytes, and panics if a parser breaks a promise on them.

pub use crate::agent_loop::fuzz::output;
pub use crate::backend::seatbelt::fuzz::seatbelt;
pub use crate::config::import::fuzz::config;
pub use crate::policy::fuzz::hosts;
pub use crate::proxy::fuzz::{hello, meter, push, socks};

/// What `read` makes of `bytes`, which must be the same whether they come at once or in pieces.
pub(crate) fn however_cut<T: PartialEq + std::fmt::Debug>(
    bytes: &[u8],
    read: impl Fn(std::slice::Chunks<'_, u8>) -> T,
) -> T {
    let whole = read(bytes.chunks(usize::MAX));
    for size in [1, 2 + bytes.len() % 61] {
        assert_eq!(read(bytes.chunks(size)), whole, "in pieces of {size}");
    }
    whole
}

#[test]
fn every_parser_keeps_its_promises_on_the_seeds() {
    let seeds = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
    for (name, target) in [
        ("config", config as fn(&[u8])),
        ("hello", hello),
        ("hosts", hosts),
        ("meter", meter),
        ("output", output),
        ("push", push),
        ("seatbelt", seatbelt),
        ("socks", socks),
    ] {
        for seed in seeds.join(name).read_dir().unwrap().map(|seed| seed.unwrap().path()) {
            println!("{}", seed.display());
            target(&std::fs::read(seed).unwrap());
        }
    }
}
