//! Command numbers, under HTCondor's names.

use std::fmt;

/// The number that opens a request, or a step within one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Command(pub i64);

macro_rules! commands {
    ($($name:ident = $number:literal,)*) => {
        impl Command {
            $(pub const $name: Self = Self($number);)*

            fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

commands! {
    UPDATE_STARTD_AD = 0,
    UPDATE_SCHEDD_AD = 1,
    UPDATE_MASTER_AD = 2,
    UPDATE_CKPT_SRVR_AD = 4,
    QUERY_STARTD_ADS = 5,
    QUERY_SCHEDD_ADS = 6,
    QUERY_MASTER_ADS = 7,
    QUERY_CKPT_SRVR_ADS = 9,
    QUERY_STARTD_PVT_ADS = 10,
    UPDATE_SUBMITTOR_AD = 11,
    QUERY_SUBMITTOR_ADS = 12,
    INVALIDATE_STARTD_ADS = 13,
    INVALIDATE_SCHEDD_ADS = 14,
    INVALIDATE_MASTER_ADS = 15,
    INVALIDATE_CKPT_SRVR_ADS = 17,
    INVALIDATE_SUBMITTOR_ADS = 18,
    UPDATE_COLLECTOR_AD = 19,
    QUERY_COLLECTOR_ADS = 20,
    INVALIDATE_COLLECTOR_ADS = 21,
    UPDATE_LICENSE_AD = 42,
    QUERY_LICENSE_ADS = 43,
    INVALIDATE_LICENSE_ADS = 44,
    UPDATE_STORAGE_AD = 45,
    QUERY_STORAGE_ADS = 46,
    INVALIDATE_STORAGE_ADS = 47,
    QUERY_ANY_ADS = 48,
    UPDATE_NEGOTIATOR_AD = 49,
    QUERY_NEGOTIATOR_ADS = 50,
    INVALIDATE_NEGOTIATOR_ADS = 51,
    QUERY_MULTIPLE_ADS = 53,
    QUERY_MULTIPLE_PVT_ADS = 54,
    UPDATE_HAD_AD = 55,
    QUERY_HAD_ADS = 56,
    INVALIDATE_HAD_ADS = 57,
    UPDATE_AD_GENERIC = 58,
    INVALIDATE_ADS_GENERIC = 59,
    UPDATE_STARTD_AD_WITH_ACK = 60,
    CCB_REGISTER = 67,
    CCB_REQUEST = 68,
    CCB_REVERSE_CONNECT = 69,
    UPDATE_GRID_AD = 70,
    QUERY_GRID_ADS = 71,
    INVALIDATE_GRID_ADS = 72,
    MERGE_STARTD_AD = 73,
    QUERY_GENERIC_ADS = 74,
    SHARED_PORT_CONNECT = 75,
    UPDATE_ACCOUNTING_AD = 77,
    QUERY_ACCOUNTING_ADS = 78,
    INVALIDATE_ACCOUNTING_ADS = 79,
    UPDATE_OWN_SUBMITTOR_AD = 80,

    NEGOTIATE = 416,
    SEND_JOB_INFO = 417,
    NO_MORE_JOBS = 418,
    JOB_INFO = 419,
    RESCHEDULE = 421,
    END_NEGOTIATE = 425,
    REJECTED = 426,
    MATCH_INFO = 440,
    ALIVE = 441,
    SET_PRIORITY = 449,
    GET_PRIORITY = 451,
    RESET_USAGE = 458,
    SET_PRIORITYFACTOR = 459,
    RESET_ALL_USAGE = 460,
    GET_RESLIST = 463,
    PERMISSION_AND_AD = 472,
    REJECTED_WITH_REASON = 476,
    DELETE_USER = 482,
    SET_ACCUMUSAGE = 494,
    SET_BEGINTIME = 495,
    SET_LASTTIME = 496,
    GET_PRIORITY_ROLLUP = 514,
    QUERY_SCHEDD_HISTORY = 515,
    QUERY_JOB_ADS = 516,
    SEND_RESOURCE_REQUEST_LIST = 518,
    SET_CEILING = 525,
    SET_FLOOR = 530,
    MANAGE_CEILING = 532,
    MANAGE_FLOOR = 533,
    MANAGE_PRIORITY_FACTOR = 534,

    DAEMONS_OFF_FLEX = 452,
    RESTART = 453,
    DAEMONS_OFF = 454,
    DAEMONS_ON = 455,
    MASTER_OFF = 456,
    CONFIG_VAL = 457,
    DAEMONS_OFF_FAST = 461,
    MASTER_OFF_FAST = 462,
    DAEMON_OFF = 467,
    DAEMON_OFF_FAST = 468,
    DAEMON_ON = 469,
    DAEMON_OFF_PEACEFUL = 483,
    DAEMONS_OFF_PEACEFUL = 484,
    RESTART_PEACEFUL = 485,
    CHILD_ON = 490,
    CHILD_OFF = 491,
    CHILD_OFF_FAST = 492,

    DC_RAISESIGNAL = 60000,
    DC_RECONFIG = 60004,
    DC_OFF_GRACEFUL = 60005,
    DC_OFF_FAST = 60006,
    DC_CONFIG_VAL = 60007,
    DC_CHILDALIVE = 60008,
    DC_AUTHENTICATE = 60010,
    DC_NOP = 60011,
    DC_RECONFIG_FULL = 60012,
    DC_INVALIDATE_KEY = 60014,
    DC_OFF_PEACEFUL = 60015,
    DC_SET_PEACEFUL_SHUTDOWN = 60016,
    DC_NOP_READ = 60020,
    DC_NOP_WRITE = 60021,
    DC_NOP_NEGOTIATOR = 60022,
    DC_NOP_ADMINISTRATOR = 60023,
    DC_NOP_OWNER = 60024,
    DC_NOP_CONFIG = 60025,
    DC_NOP_DAEMON = 60026,
    DC_NOP_ADVERTISE_STARTD = 60027,
    DC_NOP_ADVERTISE_SCHEDD = 60028,
    DC_NOP_ADVERTISE_MASTER = 60029,
    DC_SEC_QUERY = 60040,
    DC_SET_FORCE_SHUTDOWN = 60041,
    DC_OFF_FORCE = 60042,
    DC_SET_READY = 60043,
    DC_QUERY_INSTANCE = 60045,
    DC_GET_SESSION_TOKEN = 60046,
    DC_START_TOKEN_REQUEST = 60047,
    DC_FINISH_TOKEN_REQUEST = 60048,
    DC_LIST_TOKEN_REQUEST = 60049,
    DC_APPROVE_TOKEN_REQUEST = 60050,
    DC_AUTO_APPROVE_TOKEN_REQUEST = 60051,

    EYRIE_WHY = 69001,
    EYRIE_WHY_WORKER = 69002,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "command {}", self.0),
        }
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
