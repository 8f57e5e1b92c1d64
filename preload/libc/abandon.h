#pragma once

#include "base/guard.h"
