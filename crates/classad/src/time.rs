//! Absolute and relative times, and their text.

use std::fmt;

use jiff::civil::{Date, DateTime};
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use crate::number;
use crate::syntax::is_space;

pub(crate) const DAY: i64 = 86_400;
/// The Gregorian calendar repeats every 400 years, weekdays included.
const CYCLE: i64 = 146_097 * DAY;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// An instant, and the offset from UTC in which it is shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AbsTime {
    pub(crate) seconds: i64,
    pub(crate) offset: i32,
}

impl AbsTime {
    /// The instant, shown in this machine's time zone.
    pub(crate) fn local(seconds: i64) -> Self {
        let nearest = if seconds < 0 { Timestamp::MIN } else { Timestamp::MAX };
        let instant = Timestamp::from_second(seconds).unwrap_or(nearest);
        Self { seconds, offset: TimeZone::system().to_offset(instant).seconds() }
    }

    /// Reads four digits of year, then up to five fields of two digits with anything between them, then perhaps a zone.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (mut rest, zone) = split_zone(text);
        let mut fields = [0, 1, 0, 0, 0, 0];
        for (field, width) in fields.iter_mut().zip([4, 2, 2, 2, 2, 2]) {
            rest = &rest[rest.iter().take_while(|b| !b.is_ascii_digit()).count()..];
            match rest.split_at_checked(width) {
                Some((digits, after)) => {
                    *field = decimal(digits);
                    rest = after;
                }
                None if width == 4 => return None,
                None => {}
            }
        }
        let wall = CivilTime::seconds(fields)?;
        // C's `mktime` has -1 for its failure, and so HTCondor cannot read that second.
        if rest.iter().any(u8::is_ascii_digit) || wall == -1 {
            return None;
        }
        Some(zone.map_or_else(|| Self::from_wall(wall), |offset| Self { seconds: wall - i64::from(offset), offset }))
    }

    /// The instant at which this machine's clocks show `wall`.
    pub(crate) fn from_wall(wall: i64) -> Self {
        let offset = Self::local(wall.saturating_sub(Self::local(wall).offset.into())).offset;
        Self { seconds: wall.saturating_sub(offset.into()), offset }
    }

    /// What a clock at this offset shows, in seconds since 1970.
    pub(crate) fn wall(self) -> i64 {
        self.seconds.saturating_add(self.offset.into())
    }

    pub(crate) fn civil(self) -> CivilTime {
        CivilTime::at(self.wall())
    }
}

/// Takes `Z`, `+hhmm` or `+hh:mm` off the end.
fn split_zone(text: &str) -> (&[u8], Option<i32>) {
    if let [rest @ .., b'z' | b'Z'] = text.trim_end_matches(is_space).as_bytes() {
        return (rest, Some(0));
    }
    match text.as_bytes() {
        [rest @ .., sign @ (b'+' | b'-'), a, b, c, d] | [rest @ .., sign @ (b'+' | b'-'), a, b, b':', c, d]
            if !rest.is_empty() && [a, b, c, d].into_iter().all(u8::is_ascii_digit) =>
        {
            let offset = (decimal(&[*a, *b]) * 3600 + decimal(&[*c, *d]) * 60) as i32;
            (rest, Some(if *sign == b'-' { -offset } else { offset }))
        }
        whole => (whole, None),
    }
}

/// The number that a few bytes start with.
fn decimal(bytes: &[u8]) -> i64 {
    bytes.iter().take_while(|b| b.is_ascii_digit()).fold(0, |value, digit| value * 10 + i64::from(digit - b'0'))
}

impl fmt::Display for AbsTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CivilTime { year, in_cycle } = self.civil();
        let sign = if self.offset > 0 { '+' } else { '-' };
        let minutes = self.offset.unsigned_abs() / 60;
        write!(f, "{year}-{}{sign}{:02}:{:02}", in_cycle.strftime("%m-%dT%H:%M:%S"), minutes / 60, minutes % 60)
    }
}

/// A date and a time of day, in any year that 64 bits of seconds reach.
pub(crate) struct CivilTime {
    pub(crate) year: i64,
    /// The same date and time in a year that jiff can hold, which is a multiple of 400 years away.
    pub(crate) in_cycle: DateTime,
}

impl CivilTime {
    pub(crate) fn at(seconds: i64) -> Self {
        let in_cycle = EPOCH.saturating_add(SignedDuration::from_secs(seconds.rem_euclid(CYCLE)));
        Self { year: i64::from(in_cycle.year()) + 400 * seconds.div_euclid(CYCLE), in_cycle }
    }

    /// The year, month, day, hour, minute and second.
    pub(crate) fn parts(&self) -> [i64; 6] {
        let time = self.in_cycle;
        [
            self.year,
            time.month().into(),
            time.day().into(),
            time.hour().into(),
            time.minute().into(),
            time.second().into(),
        ]
    }

    /// The day of the week, where Sunday is zero.
    pub(crate) fn day_of_week(&self) -> i64 {
        self.in_cycle.weekday().to_sunday_zero_offset().into()
    }

    /// The day of the year, where the first of January is zero.
    pub(crate) fn day_of_year(&self) -> i64 {
        i64::from(self.in_cycle.day_of_year()) - 1
    }

    /// The inverse of [`CivilTime::at`]. A field that is out of range carries into the next, as in C.
    pub(crate) fn seconds([year, month, day, hour, minute, second]: [i64; 6]) -> Option<i64> {
        let year = year + (month - 1).div_euclid(12);
        let month = (month - 1).rem_euclid(12) + 1;
        let first = Date::new(year.rem_euclid(400) as i16, month as i8, 1).ok()?;
        let start = Offset::UTC.to_timestamp(first.into()).ok()?.as_second();
        year.div_euclid(400)
            .checked_mul(CYCLE)?
            .checked_add(start + (day - 1) * DAY + hour * 3600 + minute * 60 + second)
    }
}

/// Reads `[-][[[days+]hh:]mm:]ss[.fff]`, or the same with the units `d`, `h`, `m` and `s`, from the right.
pub(crate) fn parse_interval(text: &str) -> Option<f64> {
    let is_digit = |c: char| c.is_ascii_digit();
    let mut rest = text.trim_end_matches(is_space);
    let mut seconds = 0.0;
    if rest.ends_with(|c| is_digit(c) || c == 's' || c == 'S') {
        let number = rest.strip_suffix(['s', 'S']).unwrap_or(rest).trim_end_matches(is_space);
        rest = number.trim_end_matches(is_digit);
        rest = rest.strip_suffix('.').map_or(rest, |whole| whole.trim_end_matches(is_digit));
        seconds = number[rest.len()..].parse().unwrap_or(0.0);
    }
    let mut whole = 0;
    for (marks, unit) in [(['m', 'M', ':'], 60), (['h', 'H', ':'], 3600), (['d', 'D', '+'], DAY)] {
        if let Some(number) = rest.trim_end_matches(is_space).strip_suffix(marks) {
            let number = number.trim_end_matches(is_space);
            rest = number.trim_end_matches(is_digit);
            whole += unit * i64::from(number[rest.len()..].parse::<i32>().unwrap_or(0));
        }
    }
    match rest.trim_matches(is_space) {
        "" => Some(whole as f64 + seconds),
        "-" => Some(-(whole as f64 + seconds)),
        _ => None,
    }
}

/// Seconds, shown as `[-][[[days+]hh:]mm:]ss[.fff]`.
pub(crate) struct IntervalText(pub(crate) f64);

impl fmt::Display for IntervalText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.0 < 0.0 { "-" } else { "" };
        let whole = self.0.abs() as i64;
        let seconds = number::general((whole % 60) as f64 + self.0.abs().fract());
        match (whole / DAY, whole % DAY / 3600, whole % 3600 / 60) {
            (0, 0, 0) => write!(f, "{sign}{seconds:0>2}"),
            (0, 0, minutes) => write!(f, "{sign}{minutes:02}:{seconds:0>2}"),
            (0, hours, minutes) => write!(f, "{sign}{hours:02}:{minutes:02}:{seconds:0>2}"),
            (days, hours, minutes) => write!(f, "{sign}{days}+{hours:02}:{minutes:02}:{seconds:0>2}"),
        }
    }
}
