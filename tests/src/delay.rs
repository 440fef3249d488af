//! A second link between the lab's hosts, with a delay. It needs no netem.

use crate::{Lab, Running, address};

impl Lab {
    /// Gives the spare address this round trip, for as long as the result is kept.
    pub fn delay(&self, milliseconds: u32) -> Running {
        let relay =
            self.world.sh(r#"exec python3 -c "$1" "$2""#).argument(include_str!("delay.py"));
        let relay = relay.argument(&(milliseconds / 2).to_string()).start();
        assert_eq!(relay.line(), "up");
        let (node, spare) = (address::NODE, address::SPARE);
        // A larger MTU stalls TCP's window. The buffers are settings of each namespace.
        let raise = |device| {
            format!(
                "set -e; ip link set {device} mtu 9000 txqueuelen 20000 up
                 for buffer in rmem wmem; do echo 4096 131072 67108864 > /proc/sys/net/ipv4/tcp_$buffer; done"
            )
        };
        let far = format!(
            "{}; ip link set near netns {}; ip rule add from {spare} table 7; ip route add {node} dev far table 7",
            raise("far"),
            self.node.network_path()
        );
        self.world.sh(&far).succeeds();
        self.sh(&format!("{}; ip route replace {spare} dev near src {node}", raise("near")))
            .succeeds();
        relay
    }
}
