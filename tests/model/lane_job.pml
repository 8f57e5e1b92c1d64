/* One lease after another on a lane, and then another connection: preload/stream/lane_job.c. */

#define STAGE_LANE 0
#define STAGE_IDLE 1
#define STAGE_PINNED 2
#define STAGE_SPARE 3 /* pinned, and the lane is kept for the next connection */
#define STAGE_TCP 4   /* that connection has yet to take it */

/* What a scenario allows, beside sending and receiving. */
#define MAY_STALL 1 /* a request to leave, at any time */
#define MAY_SPAWN 2
#define MAY_EXEC 4
#define MAY_SHUT_WRITE 8
#define MAY_SHUT_READ 16
#define MAY_CLOSE 32
#define MAY_READ_UNSEEN 64
#define MAY_BREAK 128
#define MAY_DIE 256
#define MAY_LACK_EVIDENCE 512
#define MAY_RENEW 1024
#define MAY_BEGIN_EARLY 2048
#define MAY_AGE 4096
#define MAY_REUSE 8192
#define MAY_STOP 16384 /* the peer is so slow that RESEND_WAIT and ANSWER_WAIT run out */
#define MAY_DROP_LANE 32768
#define MAY_REST 524288 /* a tick finds that nothing has been sent */

/* With these, the product has open faults: see test_lease.py. */
#define MAY_STOP_LONG 65536   /* a hand-over outwaits LEAVING_LIMIT */
#define MAY_TAKE_TURNS 131072 /* reads through us go on beside those that we cannot see */
#define MAY_DIE_MIDWAY 262144 /* at the moments that may_die otherwise leaves out */

typedef Stream {
	unsigned stage : 3;
	bit for_good;
	bit has_holder; /* another process holds the socket, or is about to */
	bit awaits_reader; /* the opposite of evidence.has_read */
	bit has_closed_lane;
	bit told_renew;
}

Stream streams[2];
#define S streams[me]
#define has_lease (S.stage == STAGE_LANE)

inline lease_destroy()
{
	M.course = 0; M.tx = 0; M.rx = 0;
	M.news = 0; M.is_broken = 0; M.is_delivered = 0; M.told = 0;
	M.pollin = 0; M.is_hung_up = 0; M.pollhup = 0; M.pollerr = 0;
	M.cut = 0; M.reset_is_ours = 0;
	M.tx_start = 0; M.tx_switch_offset = 0; M.resend_from = 0;
	M.has_resync = 0; M.resync_left = 0; M.sent_fin = 0; M.resend_came_late = 0;
	M.rx_start = 0; M.reached_is_delivered = 0; M.leads = 0; M.consumed_at_break = 0;
	M.reported = 0; M.surely_reported = 0; M.next_on_leg = 0; M.return_mark = 0;
	R.leave = 0; R.hands_over = 0; R.forsakes = 0; R.has_waited = 0; R.is_quiet = 0;
	R.fin_is_late = 0; M.resume_offset = 0
}

/* These no longer matter, and states that differ only in them are one. */
inline forget_lane_job()
{
	S.for_good = false;
	S.awaits_reader = false;
	S.has_closed_lane = false;
	S.told_renew = false
}

inline destroy_lane(is_silent)
{
	FAR_LANE.broken = FAR_LANE.broken || (!lossy && !is_silent);
	LANE.broken = true;
	LANE.awaits_delivery = false;
	S.stage = STAGE_PINNED;
	forget_lane_job()
}

#define has_met_closed (S.has_closed_lane || has(LANE.news, CLOSED))
#define can_become_spare ((allowed & MAY_REUSE) && !connection && !LANE.broken && has_met_closed)

/* After CLOSED, a lossless lane goes without a word. */
inline end_lane_job()
{
	if
	:: can_become_spare ->
		assert(!S.told_renew);
		post(RENEW);
		S.stage = STAGE_SPARE;
		forget_lane_job()
	:: else -> destroy_lane((has_met_closed && !has(LANE.news, RENEW)))
	fi
}

inline close_leg_if_unheld()
{
	if
	:: R.closed && !S.has_holder && !has_lease -> leg_close()
	:: else
	fi
}

inline begin_lease()
{
	lane_renew();
	S.stage = STAGE_LANE;
	forget_lane_job();
	machine_start();
	look_at_leg()
}

inline retire_lease()
{
	if
	:: (R.closed || R.shut_write) && fault == CLOSED_COMES_LAST -> tell(CLOSED)
	:: else
	fi;
	S.has_closed_lane = has_told(CLOSED) || heard(CLOSED);
	S.for_good = S.for_good || R.shut_read || R.shut_write || S.has_closed_lane ||
		     LEG.own_error || !(allowed & MAY_RENEW);
	S.awaits_reader = lane_unread > 0;
	S.stage = STAGE_IDLE;
	lease_destroy();
	close_leg_if_unheld()
}

#define peer_has_left (has(LANE.news, LEAVE) || has(LANE.news, FOLLOW))
#define is_willing (!S.has_holder && !(S.awaits_reader && leg_unread))

inline run_idle()
{
	if
	:: S.for_good || R.closed || LANE.broken || has(LANE.news, CLOSED) ||
	   (is_willing && !leg_is_established) -> end_lane_job()
	:: !is_willing -> moved = false
	:: !S.told_renew && peer_has_left -> S.told_renew = true; post(RENEW)
	:: S.told_renew && (has(LANE.news, RENEW) || fault == EARLY_RENEW) -> begin_lease()
	:: else -> moved = false
	fi
}

/* A connection that cannot take the spare spoils it. */
#define spoils_spare (S.for_good || R.closed || S.has_holder || LANE.broken || !leg_is_established)
#define may_take_spare (S.stage == STAGE_TCP && !spoils_spare && has(LANE.news, RENEW))
