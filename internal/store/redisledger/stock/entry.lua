-- loadStocks runs this folder's other files. Lua builds a script's functions anew in every
-- run, so a run that has nothing to do with stocks must not call it.

local stocks

local function serveStocks(...)
  stocks = stocks or loadStocks()
  return stocks.serve(...)
end

-- sweepStocks takes what it last returned, which the header keeps. It returns nil if the run
-- has left stocks alone. Otherwise the script must store clockMs with commit, and then call
-- stocks.schedule.
local function sweepStocks(clockMs, dueMs)
  if stocks or dueMs and dueMs <= clockMs then
    stocks = stocks or loadStocks()
    return stocks.sweep(clockMs, dueMs)
  end
end

