//! Replays the seeds. An input that a fuzzer has found goes among them once its fault is fixed.

use std::{fs, path::Path};

macro_rules! replay {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            replay(stringify!($target), crate::$target);
        }
    )*};
}

replay!(
    config,
    control,
    docker,
    git_directory,
    git_object,
    head,
    host,
    mcp,
    mend,
    model_request,
    read_only_post,
    path,
    rule,
    scanner
);

fn replay(target: &str, check: fn(&[u8])) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target);
    let seeds: Vec<_> = fs::read_dir(directory).unwrap().map(|seed| seed.unwrap().path()).collect();
    assert!(!seeds.is_empty());
    for seed in seeds {
        println!("{}", seed.display());
        let whole = fs::read(seed).unwrap();
        (0..=whole.len()).for_each(|length| check(&whole[..length]));
    }
}
