//! Each ratio as a bar, with its target.

const LEFT: f64 = 310.0;
const TOP: usize = 56;
const ROW: usize = 30;
const ROOM: f64 = 320.0;

pub struct Ratio {
    pub name: &'static str,
    pub reached: f64,
    pub target: f64,
}

impl Ratio {
    /// It goes by the figure as it is shown.
    fn is_met(&self) -> bool {
        (self.reached * 100.0).round() <= (self.target * 100.0).round()
    }

    pub fn verdict(&self) -> String {
        format!("{}: {}", self.target, if self.is_met() { "met" } else { "missed" })
    }
}

/// `whole` is what has a ratio of 1.
pub fn draw(title: &str, whole: &str, ratios: &[Ratio]) -> String {
    let unit = ROOM / ratios.iter().map(|ratio| ratio.reached).fold(1.0, f64::max);
    let bar = |(index, ratio @ Ratio { name, reached, target }): (usize, &Ratio)| {
        let (y, width, mark) = (TOP + index * ROW, reached * unit, LEFT + target * unit);
        let (colour, verdict) =
            (if ratio.is_met() { "#2a7ab0" } else { "#d98a3d" }, ratio.verdict());
        let name = name.replace('`', "");
        format!(
            r##"<g transform="translate(0 {y})"><text x="{LEFT}" dx="-8" y="14" text-anchor="end">{name}</text>
<rect x="{LEFT}" width="{width:.0}" height="20" fill="{colour}"/><path d="M{mark:.0} -3v26" stroke="#000" stroke-width="2"/>
<text x="{}" y="14">{reached:.2} (target {verdict})</text></g>
"##,
            LEFT + ROOM + 10.0
        )
    };
    let bars: String = ratios.iter().enumerate().map(bar).collect();
    let (height, one) = (TOP + ratios.len() * ROW + 4, LEFT + unit);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{height}" font-family="sans-serif" font-size="12">
<rect width="820" height="{height}" fill="#fff"/>
<text x="12" y="22" font-size="14" font-weight="bold">{title}: shorter is better, and the black mark is the target</text>
{bars}<path d="M{one:.0} 48V{height}" stroke="#666" stroke-dasharray="3"/><text x="{one:.0}" y="44" text-anchor="middle">{whole}</text>
</svg>
"##
    )
}
