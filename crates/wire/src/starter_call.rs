//! A starter's calls and its shadow's replies, in HTCondor's protocol.
//!
//! A call is one message: its number, then its arguments. A reply is one message too: a result, then what was asked
//! for, or after a negative result an errno. A reply does not name its call, so it is read with that call in hand.

use eyrie_classad::Ad;
use eyrie_job::starter_call::{JobExitReason, SecSession, ShadowReply, StarterCall};

use crate::{Message, OutgoingMessage, WireError};

const GET_JOB_INFO: i64 = -63;
const JOB_EXIT: i64 = -65;
const GET_USER_INFO: i64 = -76;
const REGISTER_STARTER_INFO: i64 = -77;
const BEGIN_EXECUTION: i64 = -78;
const REGISTER_JOB_INFO: i64 = -81;
const JOB_TERMINATION: i64 = -82;
const DPRINTF_STATS: i64 = -84;
const ULOG: i64 = 284;
const GET_SEC_SESSION_INFO: i64 = 288;
const EVENT_NOTIFICATION: i64 = 304;

const DONE: i64 = 0;
/// A stock starter uses the sessions only after this result.
const SESSIONS_FOLLOW: i64 = 1;
const REFUSED: i64 = -1;

impl OutgoingMessage {
    pub fn starter_call(&mut self, call: &StarterCall) -> &mut Self {
        match call {
            StarterCall::GetJobInfo => self.int(GET_JOB_INFO),
            StarterCall::GetUserInfo => self.int(GET_USER_INFO),
            // The strings are settings that the starter proposes for each session. Eyrie proposes none.
            StarterCall::GetSecSessionInfo => self.int(GET_SEC_SESSION_INFO).string("").string(""),
            StarterCall::RegisterStarterInfo(starter) => self.int(REGISTER_STARTER_INFO).ad(starter),
            StarterCall::BeginExecution => self.int(BEGIN_EXECUTION),
            StarterCall::RegisterJobInfo(report) => self.int(REGISTER_JOB_INFO).ad(report),
            StarterCall::JobTermination(report) => self.int(JOB_TERMINATION).ad(report),
            StarterCall::EventNotification(event) => self.int(EVENT_NOTIFICATION).ad(event),
            StarterCall::DprintfStats => self.int(DPRINTF_STATS).string(""),
            StarterCall::Ulog(event) => self.int(ULOG).ad(event),
            StarterCall::JobExit { wait_status, reason, report } => {
                self.int(JOB_EXIT).int(*wait_status).int(reason.0).ad(report)
            }
            StarterCall::Unsupported(number) => self.int(*number),
        }
    }

    pub fn shadow_reply(&mut self, reply: &ShadowReply) -> &mut Self {
        match reply {
            ShadowReply::Done => self.int(DONE),
            ShadowReply::JobInfo { ad, secrets } => self.int(DONE).ad_with_secrets(ad, secrets),
            ShadowReply::UserInfo { uid, gid } => {
                self.int(DONE).ad(&Ad::builder().set("Uid", *uid).set("Gid", *gid).build())
            }
            ShadowReply::SecSessionInfo { reconnect, file_transfer } => {
                self.int(SESSIONS_FOLLOW).sec_session(reconnect).sec_session(file_transfer)
            }
            ShadowReply::Refused { errno } => self.int(REFUSED).int(*errno),
        }
    }

    fn sec_session(&mut self, session: &SecSession) -> &mut Self {
        self.secret(&session.id).secret(&session.info).secret(&session.key)
    }
}

impl Message {
    /// Arguments that the call's variant has no field for are left unread.
    pub fn starter_call(&mut self) -> Result<StarterCall, WireError> {
        Ok(match self.int()? {
            GET_JOB_INFO => StarterCall::GetJobInfo,
            GET_USER_INFO => StarterCall::GetUserInfo,
            GET_SEC_SESSION_INFO => StarterCall::GetSecSessionInfo,
            REGISTER_STARTER_INFO => StarterCall::RegisterStarterInfo(self.ad()?),
            BEGIN_EXECUTION => StarterCall::BeginExecution,
            REGISTER_JOB_INFO => StarterCall::RegisterJobInfo(self.ad()?),
            JOB_TERMINATION => StarterCall::JobTermination(self.ad()?),
            EVENT_NOTIFICATION => StarterCall::EventNotification(self.ad()?),
            DPRINTF_STATS => StarterCall::DprintfStats,
            ULOG => StarterCall::Ulog(self.ad()?),
            JOB_EXIT => StarterCall::JobExit {
                wait_status: self.int()?,
                reason: JobExitReason(self.int()?),
                report: self.ad()?,
            },
            number => StarterCall::Unsupported(number),
        })
    }

    /// Reads the reply to `call`.
    pub fn shadow_reply(&mut self, call: &StarterCall) -> Result<ShadowReply, WireError> {
        if self.int()? < 0 {
            let errno = if self.is_finished() { 0 } else { self.int()? };
            return Ok(ShadowReply::Refused { errno });
        }
        Ok(match call {
            StarterCall::GetJobInfo => {
                let (ad, secrets) = self.ad_with_secrets()?;
                ShadowReply::JobInfo { ad, secrets }
            }
            StarterCall::GetUserInfo => {
                let user = self.ad()?;
                let id = |name| user.int(name).ok_or(WireError::Missing("the ids of the job's owner"));
                ShadowReply::UserInfo { uid: id("Uid")?, gid: id("Gid")? }
            }
            StarterCall::GetSecSessionInfo => {
                ShadowReply::SecSessionInfo { reconnect: self.sec_session()?, file_transfer: self.sec_session()? }
            }
            _ => ShadowReply::Done,
        })
    }

    /// Reads the reply to [`StarterCall::GetJobInfo`] as unparsed lines, or `None` if it is a refusal. It is for
    /// simulated workers, which need four attributes and must not take the CPU from the schedd that they measure.
    pub fn job_info_lines(&mut self) -> Result<Option<Vec<&[u8]>>, WireError> {
        if self.int()? < 0 { Ok(None) } else { self.ad_lines().map(Some) }
    }

    fn sec_session(&mut self) -> Result<SecSession, WireError> {
        Ok(SecSession { id: self.secret()?, info: self.secret()?, key: self.secret()? })
    }
}

#[cfg(test)]
mod tests {
    use eyrie_classad::Secrets;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Cipher, Protection, SessionKey};

    fn delivered(protection: Option<&Protection>, fill: impl FnOnce(&mut OutgoingMessage)) -> Message {
        let mut outgoing = OutgoingMessage::new(protection);
        fill(&mut outgoing);
        Message::new(outgoing.drain(|bytes| Ok(bytes.to_vec())).unwrap(), protection).unwrap()
    }

    fn any_protection() -> impl Strategy<Value = Option<Protection>> {
        let cipher = prop_oneof![Just(Cipher::Aes), Just(Cipher::Blowfish), Just(Cipher::TripleDes)];
        prop::option::of((cipher, any::<bool>()).prop_map(|(cipher, encrypt)| Protection {
            key: SessionKey::new(cipher, b"thirty-two bytes of key material"),
            encrypt,
            sign: true,
        }))
    }

    fn any_ad() -> impl Strategy<Value = Ad> {
        prop::collection::vec(("Attr[a-z]{1,8}", "[ -~]{0,20}"), 0..6).prop_map(|attributes| {
            let mut ad = Ad::builder();
            for (name, value) in attributes {
                ad.set(&name, value);
            }
            ad.build()
        })
    }

    fn any_call() -> impl Strategy<Value = StarterCall> {
        (any_ad(), any::<i64>(), any::<i64>(), 0..200_i64).prop_flat_map(|(ad, wait_status, reason, number)| {
            prop::sample::select(vec![
                StarterCall::GetJobInfo,
                StarterCall::GetUserInfo,
                StarterCall::GetSecSessionInfo,
                StarterCall::RegisterStarterInfo(ad.clone()),
                StarterCall::BeginExecution,
                StarterCall::RegisterJobInfo(ad.clone()),
                StarterCall::JobTermination(ad.clone()),
                StarterCall::EventNotification(ad.clone()),
                StarterCall::DprintfStats,
                StarterCall::Ulog(ad.clone()),
                StarterCall::JobExit { wait_status, reason: JobExitReason(reason), report: ad },
                StarterCall::Unsupported(number),
            ])
        })
    }

    fn any_session() -> impl Strategy<Value = SecSession> {
        prop::array::uniform3("[ -~]{0,40}").prop_map(SecSession::from)
    }

    /// Everything in a reply, its secrets too.
    fn exposed(reply: &ShadowReply) -> String {
        match reply {
            ShadowReply::Done => "done".into(),
            ShadowReply::JobInfo { ad, secrets } => format!("{ad}{:?}", secrets.expose("TransferKey")),
            ShadowReply::UserInfo { uid, gid } => format!("user {uid} {gid}"),
            ShadowReply::SecSessionInfo { reconnect, file_transfer } => {
                format!("{:?}", [reconnect, file_transfer].map(|session| [&session.id, &session.info, &session.key]))
            }
            ShadowReply::Refused { errno } => format!("refused {errno}"),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_call_reads_as_it_was_written(protection in any_protection(), call in any_call()) {
            let read = delivered(protection.as_ref(), |message| _ = message.starter_call(&call)).starter_call().unwrap();
            prop_assert_eq!(format!("{read:?}"), format!("{call:?}"));
        }

        #[test]
        fn a_reply_reads_as_it_was_written(
            protection in any_protection(),
            ad in any_ad(),
            reconnect in any_session(),
            file_transfer in any_session(),
            [uid, gid, errno] in any::<[u32; 3]>(),
        ) {
            let secrets = Secrets::of("TransferKey", &reconnect.key);
            for (call, reply) in [
                (StarterCall::BeginExecution, ShadowReply::Done),
                (StarterCall::GetJobInfo, ShadowReply::JobInfo { ad, secrets }),
                (StarterCall::GetUserInfo, ShadowReply::UserInfo { uid: uid.into(), gid: gid.into() }),
                (StarterCall::GetSecSessionInfo, ShadowReply::SecSessionInfo { reconnect, file_transfer }),
                (StarterCall::GetJobInfo, ShadowReply::Refused { errno: errno.into() }),
            ] {
                let mut message = delivered(protection.as_ref(), |message| _ = message.shadow_reply(&reply));
                prop_assert_eq!(exposed(&message.shadow_reply(&call).unwrap()), exposed(&reply));
                prop_assert!(message.is_finished());
            }
        }
    }

    #[test]
    fn an_exit_has_htcondors_numbers_in_htcondors_order() {
        let exit = StarterCall::JobExit { wait_status: 256, reason: JobExitReason::EXITED, report: Ad::default() };
        let mut message = delivered(None, |message| _ = message.starter_call(&exit));
        assert_eq!([(); 3].map(|()| message.int().unwrap()), [-65, 256, 100]);
    }
}
