//! The entry points of the targets in fuzz/. Each takes any bytes, and panics if a parser breaks a promise on them.

pub use policy::fuzz::hosts;
pub use project::fuzz::{gitconfig, index, scan};
pub use proxy::fuzz::{dns, hello, meter, push, socks};
pub use sandbox::seatbelt::fuzz::seatbelt;

pub use crate::agent_loop::fuzz::output;
pub use crate::config::import::fuzz::config;

#[test]
fn every_parser_keeps_its_promises_on_the_seeds() {
    let seeds = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
    for (name, target) in [
        ("config", config as fn(&[u8])),
        ("dns", dns),
        ("gitconfig", gitconfig),
        ("hello", hello),
        ("hosts", hosts),
        ("index", index),
        ("meter", meter),
        ("output", output),
        ("push", push),
        ("scan", scan),
        ("seatbelt", seatbelt),
        ("socks", socks),
    ] {
        for seed in seeds.join(name).read_dir().unwrap().map(|seed| seed.unwrap().path()) {
            println!("{}", seed.display());
            target(&std::fs::read(seed).unwrap());
        }
    }
}
