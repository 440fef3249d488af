//! Seeded properties of the scanner and the filter. A failure names its seed.

mod compressed;
mod framed;
mod harness;
mod hostile;
mod inputs;
mod plain;
