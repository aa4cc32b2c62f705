//! A job's arguments and environment.
//!
//! Each has an attribute in HTCondor's V2 syntax, which has quoting (`Arguments`, `Environment`), and an older one in
//! the V1 syntax (`Args`, `Env`). The newer one wins.

use std::sync::LazyLock;

use super::Ad;
use crate::{EvalContext, Expr};

impl Ad {
    /// The job's arguments, split into words. The error is a clause whose subject is the job.
    pub fn arguments(&self) -> Result<Vec<String>, &'static str> {
        static WORDS: LazyLock<Option<Expr>> = LazyLock::new(|| {
            Expr::parse(r#"isString(Arguments) ? argsToList(Arguments) : argsToList(Args ?: "", 1)"#).ok()
        });
        self.words(&WORDS).ok_or("its Arguments attribute has an unclosed quote")
    }

    /// The job's environment, as names and values. The error is a clause whose subject is the job.
    pub fn environment(&self) -> Result<Vec<(String, String)>, &'static str> {
        static WORDS: LazyLock<Option<Expr>> = LazyLock::new(|| {
            Expr::parse(r#"argsToList(isString(Environment) ? Environment : envV1ToV2(Env ?: ""))"#).ok()
        });
        let words = self.words(&WORDS).ok_or("its environment has an unclosed quote, or an entry without `=`")?;
        Ok(words
            .iter()
            .filter_map(|word| word.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect())
    }

    fn words(&self, expr: &Option<Expr>) -> Option<Vec<String>> {
        expr.as_ref()?.eval(&EvalContext::new(0).my(self)).strings()
    }
}
