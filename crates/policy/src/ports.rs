//! What a port's number suggests, where a connection was refused before it said anything.

use crate::List;

/// Besides these, HTTPS is usual on any port that ends in 443, and HTTP on any from 8000 to 8999.
const WEB: [u16; 10] = [80, 3000, 4000, 4873, 5000, 5173, 9000, 9090, 9200, 11434];
/// Databases, queues and remote shells. Ports below 1024 count too.
const NOT_WEB: [u16; 17] = [
    1433, 1521, 1883, 2222, 3306, 3389, 4222, 5432, 5671, 5672, 6379, 8883, 9092, 9418, 11211,
    27017, 29418,
];

impl List {
    /// Returns the narrowest list whose rule would do for what this port usually serves.
    pub fn usual_for(port: u16) -> Option<Self> {
        match port {
            _ if NOT_WEB.contains(&port) => Some(Self::Tcp),
            _ if WEB.contains(&port) || port % 1000 == 443 => Some(Self::Read),
            8000..=8999 => Some(Self::Read),
            ..1024 => Some(Self::Tcp),
            _ => None,
        }
    }
}
