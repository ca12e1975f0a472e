"""`watch`: alerts and metrics, worked out from the files by one reader beside the job."""
