/* One lease after another on a lane: preload/stream/booking.c. */

#define STAGE_LANE 0
#define STAGE_IDLE 1
#define STAGE_PINNED 2

/* What a scenario allows, beside sending and receiving. */
#define MAY_STALL 1
#define MAY_SPAWN 2
#define MAY_EXEC 4
#define MAY_SHUT_WRITE 8
#define MAY_SHUT_READ 16
#define MAY_CLOSE 32
#define MAY_CLOSE_SHARED 64
#define MAY_BREAK 128
#define MAY_DIE 256
#define MAY_BE_BLIND 512
#define MAY_RENEW 1024
#define MAY_BEGIN_EARLY 2048

typedef Booking {
	unsigned stage : 2;
	bit for_good;
	bit has_heir; /* another process holds the socket, and knows only the leg */
	bit told_renew;
}

Booking bookings[2];
#define B bookings[me]
#define has_lease (B.stage == STAGE_LANE)

inline lease_destroy()
{
	M.course = 0; M.tx = 0; M.rx = 0;
	M.news = 0; M.is_broken = 0; M.is_delivered = 0; M.told = 0;
	M.pollin = 0; M.is_hung_up = 0; M.pollhup = 0; M.pollerr = 0;
	M.saw_end = 0; M.cut = 0;
	M.tx_start = 0; M.resend_from = 0; M.resync_left = 0; M.sent_fin = 0;
	M.rx_start = 0; M.reached_is_delivered = 0; M.leads = 0;
	M.consumed_at_break = 0; M.reported = 0; M.surely_reported = 0; M.next_on_leg = 0; M.return_mark = 0;
	W.leave = 0; W.hand_over = 0; W.forsakes = 0; W.shared = 0
}

/* After CLOSED, a lossless lane goes without a word. */
inline end_booking(is_silent)
{
	FAR_LANE.broken = FAR_LANE.broken || (!lossy && !is_silent);
	LANE.broken = true;
	B.stage = STAGE_PINNED;
	/* These no longer matter, and states that differ only in them are one. */
	B.for_good = false;
	B.told_renew = false;
	LANE.awaits_delivery = false
}

inline close_leg_if_unheld()
{
	if
	:: W.closed && !B.has_heir && !has_lease -> leg_close()
	:: else
	fi
}

inline retire_lease()
{
	B.for_good = B.for_good || W.closed || W.shut_read || W.shut_write || M.saw_end ||
		     LEG.own_error || !(allowed & MAY_RENEW);
	B.stage = STAGE_IDLE;
	B.told_renew = false;
	lease_destroy();
	close_leg_if_unheld()
}

#define peer_has_left (has(LANE.news, LEAVE) || has(LANE.news, FOLLOW))

inline run_idle()
{
	if
	:: B.for_good || W.closed || LANE.broken || has(LANE.news, END) || !leg_is_established ->
		end_booking((has(LANE.news, CLOSED) || has(FAR_LANE.news, CLOSED)))
	:: B.has_heir -> moved = false
	:: !B.told_renew && peer_has_left -> B.told_renew = true; post(RENEW)
	:: B.told_renew && (has(LANE.news, RENEW) || fault == EARLY_RENEW) ->
		lane_renew();
		B.stage = STAGE_LANE;
		B.told_renew = false;
		LEG.received = LEG.received + LEG.heirs_received;
		LEG.heirs_received = 0;
		machine_start();
		look_at_leg()
	:: else -> moved = false
	fi
}
