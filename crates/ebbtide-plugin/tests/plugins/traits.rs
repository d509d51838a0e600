//! The traits that programs rely on. Auto traits come and go with private fields, and nothing else
//! would notice. These checks fail by not compiling.

use std::error::Error;
use std::fmt::Debug;

use ebbtide_plugin::*;

const fn is_shared<T: Debug + Send + Sync + Unpin + 'static>() {}
const fn is_handle<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
const fn is_error<T: Error + Send + Sync + 'static>() {}

const _: () = {
    is_handle::<Host>();
    is_handle::<Plugin>();
    is_handle::<Policy>();
    is_handle::<Manifest>();
    is_handle::<extension::Definition>();
    is_handle::<exchange::Exchange>();
    is_handle::<exchange::Event>();
    is_handle::<trust::TrustPolicy>();
    is_handle::<trust::Verifier>();
    is_shared::<exchange::Builder>();
    is_error::<LoadError>();
    is_error::<SettingError>();
    is_error::<extension::AttachError>();
    is_error::<extension::CallError>();
    is_error::<exchange::ExchangeError>();
    is_error::<trust::CacheError>();
    is_error::<trust::Refusal>();
    is_error::<trust::TrustPolicyError>();
};
