//! Shows an amount of bytes.

use std::fmt::{self, Display};

/// To three figures, in binary units.
pub struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (mut amount, mut units) =
            (self.0 as f64, ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].into_iter());
        let mut unit = "B";
        while amount >= 999.5
            && let Some(next) = units.next()
        {
            (amount, unit) = (amount / 1024.0, next);
        }
        match (unit, amount) {
            ("B", _) | (_, 99.95..) => write!(f, "{} {unit}", amount.round() as u64),
            (_, 9.995..) => write!(
                f,
                "{}.{} {unit}",
                (amount * 10.0).round() as u64 / 10,
                (amount * 10.0).round() as u64 % 10
            ),
            _ => write!(
                f,
                "{}.{:02} {unit}",
                (amount * 100.0).round() as u64 / 100,
                (amount * 100.0).round() as u64 % 100
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_three_figures() {
        let sizes = [0, 999, 1000, 1536, 10 << 10, 1023 << 10, 123 << 20, u64::MAX]
            .map(|bytes| Size(bytes).to_string());
        assert_eq!(
            sizes,
            ["0 B", "999 B", "0.98 KiB", "1.50 KiB", "10.0 KiB", "1.00 MiB", "123 MiB", "16.0 EiB"]
        );
    }
}
